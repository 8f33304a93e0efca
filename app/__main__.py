from tapewire.app.cli import main

main()
