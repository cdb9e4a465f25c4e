"""What an operator does with a queue's messages."""
