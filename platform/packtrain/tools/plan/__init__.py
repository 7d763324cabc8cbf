"""`packtrain plan`: which layouts fit, and how fast each would be."""
