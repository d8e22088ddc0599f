from mat_arch.analyze import main

if __name__ == "__main__":
    main()
