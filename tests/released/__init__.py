"""What releases wrote, and the questions that both they and today's code are asked."""
