"""AᴴWA as a convolution: its kernel, its application to images, and the reverse of that."""
