from leyden.cli import main

main()
