"""Back ends: a `Program` in, an `Executable` out. Each is imported when it is first used."""
