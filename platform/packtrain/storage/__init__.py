"""Files at a path or a URI. Only this folder knows which file system they are on."""
