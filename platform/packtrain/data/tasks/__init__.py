"""From the recipe's tasks and prompts to the tokens that the ranks score, and from their scores to accuracies."""
