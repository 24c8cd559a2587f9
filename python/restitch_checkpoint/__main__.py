from ._engine import main

main()
