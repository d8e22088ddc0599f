from mat_arch.export import main

if __name__ == "__main__":
    main()
