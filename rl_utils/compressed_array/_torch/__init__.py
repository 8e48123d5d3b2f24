"""CompressedTensor, and how frames reach a device. The rest of the package works without torch."""
