"""`packtrain doctor`: measuring the nodes, and naming what slows them."""
