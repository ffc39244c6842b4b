"""An OpenAI-compatible HTTP server over a loaded model. It needs the extra `server`."""
