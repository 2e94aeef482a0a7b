"""First drafts of a policy: from an OpenAPI document, an MCP server or a recording."""
