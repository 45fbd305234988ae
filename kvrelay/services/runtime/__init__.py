"""What every service needs: its lifecycle, gRPC set-up and authentication."""
