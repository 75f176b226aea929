package cli

import "strings"

// offerFlagError turns an error of readOffer, which begins with the name of a
// flag, into a flagError.
func offerFlagError(err error) error {
	message, aboutFlag := strings.CutPrefix(err.Error(), "--")
	if !aboutFlag {
		return err
	}
	flag, problem, _ := strings.Cut(message, " ")
	return flagErrorf(flag, "%s", problem)
}
