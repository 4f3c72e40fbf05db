"""The studies and the load tester. They reach the server only over HTTP."""
