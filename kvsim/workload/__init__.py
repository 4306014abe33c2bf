"""What is asked of a deployment, and when it is sent."""
