"""Files that an engine cannot load. These are checked and repaired before any comparison matters."""
