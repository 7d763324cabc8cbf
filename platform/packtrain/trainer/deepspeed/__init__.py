"""Every use of DeepSpeed."""
