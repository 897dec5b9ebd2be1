"""The most used methods as single loops for the CPU. They are bound by memory traffic, so fusing wins."""
