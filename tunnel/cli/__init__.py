"""The commands, one to a file. They parse and print, and leave the work to other packages."""
