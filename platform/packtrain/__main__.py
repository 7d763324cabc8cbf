from packtrain.cli.main import main

main()
