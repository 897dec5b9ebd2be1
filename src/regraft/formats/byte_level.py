"""The alphabet in which byte-level BPE spells bytes."""

# Byte-level BPE writes a printable Latin-1 byte as itself, and the others as the characters from U+0100 on.
UNPRINTABLE = dict(enumerate((byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()), 256))
