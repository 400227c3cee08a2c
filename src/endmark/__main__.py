from endmark.cli import main

main()
