"""Methods that need only products: conjugate gradients, low-rank sketches and traces."""
