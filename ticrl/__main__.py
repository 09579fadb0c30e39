from ticrl.cli import main

main()
