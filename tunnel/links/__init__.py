"""Links between processes: their connections, how they are dialled, and how they are kept."""
