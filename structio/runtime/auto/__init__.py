"""`executor="auto"`: the host answers, until a race has shown which executor is fastest."""
