"""Starting and supervising the rank processes of one node. Nothing here imports Ray."""
