"""Which job takes a free slot, on which backend, and who reads its prompt."""
