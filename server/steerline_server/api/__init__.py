"""The HTTP side: routes, validation and the vector store."""
