"""All the reading that comes before resolving: headers, a source's files and a template's output."""
