"""What every tool needs. The SDK imports none of it."""
