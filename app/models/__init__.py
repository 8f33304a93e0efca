"""Published models: functions frozen with the values that they use, apart from any context."""
