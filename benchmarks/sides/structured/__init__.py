"""The sides of the workloads on trees and graphs."""
