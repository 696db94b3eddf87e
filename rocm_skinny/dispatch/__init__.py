"""Which calls take a kernel, with which tile, and what happens to the rest."""
