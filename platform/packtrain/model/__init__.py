"""From the recipe's model section to local files, a config and the table of what trains."""
