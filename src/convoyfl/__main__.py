from convoyfl.cli import main

main()
