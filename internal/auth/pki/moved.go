package pki

import "strings"

// IsDateError stands for errors.Is(err, ErrCertificateDates) on a connection that lacks DialOptions.
func IsDateError(err error) bool {
	if err == nil {
		return false
	}
	refusedHere := strings.Contains(err.Error(), "certificate has expired or is not yet valid")
	refusedThere := strings.Contains(err.Error(), "tls: expired certificate")
	return refusedHere || refusedThere
}
