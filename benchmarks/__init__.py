"""Times Tapewire, through its client over loopback, in turns with its peers. Run it with `make bench`."""
