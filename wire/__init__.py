"""What crosses the wire: commands, replies, errors and tensor codecs."""
