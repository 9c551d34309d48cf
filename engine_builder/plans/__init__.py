"""What is known about a built plan, and which calls it takes."""
