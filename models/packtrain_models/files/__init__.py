"""Weights in Hugging Face's and PEFT's folders, and weights drawn from a seed."""
