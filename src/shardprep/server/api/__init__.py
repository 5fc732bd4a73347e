"""OpenAI's protocol, in the server's own process. All that is text is handled here."""
