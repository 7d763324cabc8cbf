"""The main function of `train`, and the loop that carries out the controller's decisions on a cluster."""
