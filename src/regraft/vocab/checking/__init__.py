"""The checks of `audit`, which `transplant` also runs on its own output."""
