from dpp.cli import main

main()
