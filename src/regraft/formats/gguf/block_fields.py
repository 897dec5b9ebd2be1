"""Where each kind of field starts among those of an unpacked block. The units are the bits of fp16 numbers."""

UNIT, MINIMUM_UNIT, SCALES, MINIMUMS, CODES = 0, 1, 2, 18, 34
