from qwenlet.cli import main

main()
