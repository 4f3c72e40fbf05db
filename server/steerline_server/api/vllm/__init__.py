"""The only part of the API that knows vLLM: its engine client, front end and limits."""
