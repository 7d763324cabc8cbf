"""All of Ray: the embedded cluster, the trainer, rank groups, keepers, the aggregator and the driver."""
