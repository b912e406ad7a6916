"""From users' files to token ids: files give records, records give rows, and rows give prompts or examples."""
