package job

// Document is what a reader knows about its input and a spec cannot hold.
type Document interface {
	// Setting describes how the document gives the field at a path. It returns
	// the zero Setting for a field that the document says nothing about.
	Setting(Path) Setting
}

// Presence says whether a document gives a field a value.
type Presence uint8

const (
	// Absent means that the document does not mention the field. If the field
	// is zero it gets its default, or is reported as missing.
	Absent Presence = iota
	// Given means that the field's value stands, even if it is zero.
	Given
	// Null means that the document mentions the field, and says that it has no
	// value. The field gets its default, or is reported as missing.
	Null
	// NoValue means that the document mentions the field, and the reader has no
	// value for it, as when it has reported that as wrong. The field gets its
	// default, and is not reported as missing.
	NoValue
)

// Setting describes how a document gives one field. All but Presence serve only
// to word the problems well, and a reader may leave them out.
type Setting struct {
	Presence Presence
	// Name is what the document calls the field, if that is not the field's name.
	Name string
	// Line is where the setting is, for a problem that lies between two settings.
	Line int
	// Inherited says that the value comes from an enclosing block.
	Inherited bool
	// Incomplete says that the reader has reported an error, so the value may
	// lack a part. Rules that would only echo that error are skipped.
	Incomplete bool
}

// Settings is a Document that lists its settings by path. A nil one is valid,
// and says that each field that is zero is not set.
type Settings map[Path]Setting

// Setting implements Document.
func (s Settings) Setting(path Path) Setting { return s[path] }

// Give records that the values at those paths stand, even if they are zero.
func (s Settings) Give(paths ...Path) {
	for _, path := range paths {
		s[path] = Setting{Presence: Given}
	}
}
