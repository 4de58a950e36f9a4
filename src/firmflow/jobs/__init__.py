"""File-to-file operations. The CLI and the web UI call these, and add only input handling and display."""
